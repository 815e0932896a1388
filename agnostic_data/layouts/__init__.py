"""From the documents' lengths to a plan: which pieces of which documents go in which row.

Start reading at layout.py, which has what every layout must provide, and then at pad.py, the simplest one. Follow one
document to its row:

1. frame.py adds the BOS and EOS that it lacks, and trimming.py shortens the prompt and the response.
2. fitting.py splits, truncates or drops what is still too long. pad.py gives each piece a row, and pack.py fills rows
   with best_fit.py. blocks.py needs no fitting, since it joins the documents end to end.
3. plans.py does this a *window* of consecutive documents at a time, and caches a large plan.
4. `Layout.pieces` says what a row holds, and contents.py turns that into columns for the kernel.

`Layout.sequences_with` leads back from a document to its rows, and `Layout.losses` says what is in none. streamed.py
applies a layout to each era of a stream.

A *sequence* is one line of a batch's arrays. It is the same as a row, except that a padded preference is one row of two
sequences. A *slot* is the room for one token, which may be a BOS or an EOS that the layout adds.

Plans read few tokens: held.py looks at each document's first and last, and trimming.py at whether a template writes
BOS. survey.py reads them all, to report mistakes.
"""
