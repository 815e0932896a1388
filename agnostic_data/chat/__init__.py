"""Conversations, from a record to ids and the spans that are learned.

Start reading at encoder.py, which takes a record through these steps:

1. conversations.py brings the record to one form, with messages.py, content.py, tools.py, keys.py and ranked.py.
2. special_text.py hides any text that spells a special token.
3. template.py renders the chat. sandbox.py, metering.py, growth.py and budget.py limit what a template may do.
4. spans.py and turn_ends.py find the replies in the text, and accounting.py checks that nothing was lost.
5. tokenizing.py encodes the text, and finds the replies' tokens.

In these files, the *cue* is the template's generation prompt, and a *closer* is a token that ends a turn.
"""
