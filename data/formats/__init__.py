"""From records in any layout, such as ShareGPT or Alpaca, to examples."""
