"""What a record means. Each schema recognises its own records, and makes the encoder that turns them into ids.

Start reading at schema.py, which has the interface, and then at text.py, the simplest schema. detection.py chooses a
schema when the user names none. unused_fields.py judges the fields that the chosen one does not read.
All of them work on a block of records at a time, through fields.py and, for ids, number_lists.py.
"""
