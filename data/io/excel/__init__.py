"""Reading Excel workbooks, with each cell as the text that a spreadsheet shows."""
