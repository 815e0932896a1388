"""From the documents' lengths to a plan: which pieces of which documents go in which row.

A `Layout` is frozen options, checked against a `CorpusInfo` alone. ``layout.plan(documents)`` gives a `Plan`. Start at
layout.py, which has both, and then read pad.py, the simplest kind. Follow one document to its row:

1. frame.py adds the BOS and EOS that it lacks, which held.py finds out, and shortens the prompt and the response.
2. fit.py splits, truncates or drops what is still too long. pad.py gives each piece a row, and pack.py fills rows with
   best_fit.py. blocks.py needs no fitting, since it joins the documents end to end.
3. cache.py does this a *window* of consecutive documents at a time, and keeps a large plan on disk.
4. `Plan.pieces` says what a row holds, and `Contents` turns that into the columns from which fields are made.

`Plan.sequences_with` leads back from a document to its rows, and `Plan.losses` says what is in none.

A *sequence* is one line of a batch's arrays. It is the same as a row, except that a padded preference is one row of two
sequences. A *slot* is the room for one token, which may be a BOS or an EOS that the layout adds.
"""
