"""Under any views, cuts and layouts, each value arrives with its own token.

Every token of a source has an id of its own, and its values are made from that id. So a batch's targets say which
values it must hold, whatever way they came.
"""

import itertools
import tempfile

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import agnostic_data as ad

EOS, BOS = 256, 257  # As the tokenizer "bytes" has them. A source's own ids stay below these.
VIEWS = ["select", "slice", "shuffle", "split", "unique", "concat", "save", "chunk"]


def values_of(marks):
    """Both token columns. A token's mark is its id, and that of an EOS place is minus the id before it."""
    marks = np.asarray(marks)
    return {"own": marks.astype(np.float32), "two": np.stack([marks / 2, marks * 2], axis=-1).astype(np.float16)}


class Source:
    """A corpus behind a chain of views. It gets its token columns from its records, or somewhere along the chain."""

    def __init__(self, draw, pairs, from_records, folder):
        self.draw, self.pairs, self.from_records, self.folder = draw, pairs, from_records, folder
        self.ids = itertools.count(3)
        self.ends = []  # The ids whose EOS place has a value.
        self.has_columns = False
        self.corpus = self.new(6)
        views = draw(st.lists(st.sampled_from(VIEWS[:-1] if pairs else [*VIEWS, "chunk"]), max_size=4))
        if not from_records:
            views.insert(draw(st.integers(0, len(views))), "attach")
        for view in views:
            self.corpus = self.viewed(view, self.corpus)

    def new(self, most_documents):
        sizes = st.tuples(st.integers(1, 5) if self.pairs else st.just(0), st.integers(1, 9))
        sides = [
            [list(itertools.islice(self.ids, size)) for size in document]
            for document in self.draw(st.lists(sizes, min_size=2, max_size=most_documents))
        ]
        if self.from_records:
            records = [
                {"input_ids": response, **({"condition_input_ids": prompt} if self.pairs else {})}
                | {name: array.tolist() for name, array in values_of(prompt + response).items()}
                for prompt, response in sides
            ]
            return ad.tokenize(records, "bytes", token_columns=["own", "two"], cache_dir=self.folder, threads=1)
        prompts, responses = zip(*sides, strict=True)
        corpus = ad.Corpus.from_tokens(responses, conditions=prompts if self.pairs else None, bos=BOS, eos=EOS)
        return self.viewed("attach", corpus) if self.has_columns else corpus

    def viewed(self, view, corpus):
        draw, index = self.draw, st.integers(0, len(corpus) - 1)
        match view:
            case "attach":
                self.has_columns = True
                self.ends += [ids[-1] for ids in corpus]
                for name, array in values_of([mark for ids in corpus for mark in (*ids, -ids[-1])]).items():
                    corpus = corpus.with_token_column(name, array)
                return corpus
            case "select":
                return corpus.select(draw(st.lists(index, min_size=1, max_size=8)))
            case "slice":
                return corpus[draw(index) :: draw(st.sampled_from([1, 2, -1]))]
            case "shuffle":
                return corpus.shuffle(draw(st.integers(0, 9)))
            case "split":
                return unless_empty(corpus.split, {"a": 1, "b": 1}, seed=draw(st.integers(0, 9)), by="chunk")["a"]
            case "unique":
                return corpus.unique()
            case "concat":
                other = corpus if draw(st.booleans()) else self.new(3)
                return ad.concat(draw(st.permutations([corpus, other])))
            case "save":
                corpus.save(path := tempfile.mkdtemp(dir=self.folder))
                return ad.open_corpus(path)
        return corpus.chunk(draw(st.integers(1, 5)))

    def rows(self, length, alone):
        layout = self.draw(st.sampled_from([ad.blocks, ad.pack, ad.pad]))
        options = {"bos": st.booleans(), "eos": st.booleans()}
        optional = {}
        if layout is ad.blocks:
            options |= {"isolate": st.booleans(), "tail": st.sampled_from(["pad", "drop"])}
            overlap = {"stride": st.integers(1, length), "overlap": st.sampled_from(["context", "learn"])}
            options |= self.draw(st.sampled_from([{}, {"reshuffle": st.just(True)}, overlap]))
        else:
            options["overflow"] = st.sampled_from(["split", "truncate", "drop"])
        if layout is not ad.blocks and self.pairs:
            optional |= {"cut": st.just("start"), "max_response": st.integers(1, length - 2)}
        if layout is ad.pad and self.pairs:
            optional["max_prompt"] = st.integers(1, 4)
        if layout is ad.pad and alone:
            optional["side"] = st.just("left")
        return unless_empty(layout, self.corpus, length, **self.draw(st.fixed_dictionaries(options, optional=optional)))

    def check(self, batch, cells, targets, before):
        """Check the `cells` that learn one of this source's tokens. `before` has the token before each target."""
        targets, before = targets[cells], before[cells]
        marks = np.select([targets < EOS, (targets == EOS) & np.isin(before, self.ends)], [targets, -before], 0)
        for name, expected in values_of(marks).items():
            assert batch[name][cells].tolist() == expected.tolist()
            assert batch[name].dtype == (np.float32 if self.from_records else expected.dtype)

        places = batch["target_index"][cells]
        assert ((places == -1) == (targets == BOS)).all()
        at_places = np.array([mark for ids in self.corpus for mark in (*ids, -ids[-1])])
        assert (
            at_places[places[places >= 0]].tolist() == np.where(targets == EOS, -before, targets)[places >= 0].tolist()
        )


def unless_empty(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ad.DataError as error:
        assume("gives no rows" not in str(error) and "no tokens" not in str(error))
        raise


@given(st.data(), st.booleans(), st.booleans(), st.sampled_from([1, 1, 2]), st.sampled_from([4, 6, 12]))
def test_each_value_arrives_with_its_own_token(data, pairs, from_records, num_sources, length):
    draw = data.draw
    with tempfile.TemporaryDirectory() as folder:
        sources = [Source(draw, pairs, from_records, folder) for _ in range(num_sources)]
        rows = {name: source.rows(length, num_sources == 1) for name, source in zip("ab", sources, strict=False)}
        drawn = ad.mix(rows, {"a": 2, "b": 1}, num_rows=12) if num_sources == 2 else rows["a"]
        options = {"seed": draw(st.integers(0, 9)), "format": draw(st.sampled_from([None, "transformers"]))}
        if not pairs and all("pad" not in repr(one) for one in rows.values()):
            options["length"] = draw(st.sampled_from([None, 2, {0: length // 2, 1: length}]))
        batches = ad.Batches(drawn, 4, epochs=2, extras=["own", "two", "target_index", "source"], **options)
        world_size = draw(st.sampled_from([1, 2, 4]))
        for rank in range(world_size):
            for batch in batches.shard(rank, world_size):
                ids = batch["input_ids"]
                owners = batch["source"].reshape(len(ids), -1)
                if options["format"]:
                    learned, targets, before = batch["labels"] != -100, batch["labels"], np.roll(ids, 1, axis=1)
                else:
                    learned, targets, before = batch["loss_weights"] != 0, batch["targets"], ids
                for number, source in enumerate(sources):
                    source.check(batch, learned & (owners == number), targets, before)
                assert not batch["own"][~learned].any() and not batch["two"][~learned].any()
                assert (batch["target_index"][~learned] == -1).all()
