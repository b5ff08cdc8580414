"""`trueup report`: one self-contained HTML file about a run, or about several."""
