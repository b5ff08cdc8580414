from trueup.pipeline.cli.main import main

main()
