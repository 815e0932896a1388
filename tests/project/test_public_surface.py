"""The public names and signatures, which later releases must keep."""

import dataclasses
import inspect
import re

import typer

import agnostic_data as ad
import agnostic_jax
import agnostic_torch
from agnostic_data import adapting, conformance
from command import app
from stored.test_orders_and_stores import FIXTURES


def members_of(cls):
    """What a class defines, and what it inherits from our other classes."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("agnostic_")]
    return {member: inner for base in reversed(ours) for member, inner in vars(base).items()}


def public_objects():
    for module in (ad, agnostic_torch, agnostic_jax, conformance, adapting):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for member, inner in members_of(value).items() if isinstance(value, type) else ():
                if not member.startswith("_") and (hasattr(inner, "__get__") and not inspect.ismemberdescriptor(inner)):
                    yield f"{module.__name__}.{name}.{member}", getattr(value, member)


def surface():
    """Classes that only the library constructs are listed without their arguments."""
    for name, value in public_objects():
        made_for_you = value in (
            ad.Corpus,
            ad.Rows,
            ad.Mix,
            ad.Config,
            agnostic_torch.Loader,
            adapting.Batch,
            adapting.BatchSpec,
            adapting.MapFacts,
            adapting.Random,
            adapting.RowFacts,
            ad.DataError,
            ad.DataWarning,
        )
        if made_for_you or not callable(value):
            yield name
            if value in (adapting.BatchSpec, adapting.RowFacts):
                yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
            continue
        plain = [one.replace(annotation=one.empty) for one in inspect.signature(value).parameters.values()]
        yield re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(plain)}")
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["agnostic-data", name, *(option for one in command.params for option in one.opts)])


def test_the_public_surface():
    assert list(surface()) == (FIXTURES / "api.txt").read_text().splitlines()


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public_objects() if not value.__doc__] == []
