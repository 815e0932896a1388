"""The inspector: what a model will see, where it came from, and what is left out.

Start reading at report.py, which has the five kinds of report. Each is gathered from core objects by one file:
steps.py, documents.py, find.py, dropped.py and stats.py. terminal.py, page.py and as_json.py draw them, and read no
corpus. show.py is what the `show` methods call.
"""
