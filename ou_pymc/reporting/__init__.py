"""The HTML report, with its tables and figures. `output` can be imported without Matplotlib."""
