from trueup.pipeline.cli import main

main()
