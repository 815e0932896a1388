"""The inspector's views, for a terminal, a page or a notebook. They take plain data, and read no corpus.

Start reading at facts.py, which has that data. terminal.py and page.py draw it, and display.py chooses between the two.
"""
