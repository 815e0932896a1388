"""Conversations, from a record to ids and the spans that are learned.

Start reading at encoder.py, which takes a record through these steps:

1. conversations.py brings the record to one form, with messages.py.
2. turns.py decides which documents it becomes, so that each reply follows its own prompt.
3. template.py renders each of them, and sandbox.py limits what a template may do.
4. spans.py finds the replies in the text, and accounting.py checks that nothing was lost. skeletons.py saves both of
   these steps for a shape of chat that it has seen.
5. tokenizing.py encodes the text, keeps what spells a special token as text, and finds the replies' tokens.

In these files, the *cue* is the template's generation prompt, and a *closer* is a token that ends a turn.
"""
