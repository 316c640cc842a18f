"""Excel workbook output, which the user may edit between runs."""
