"""Read a table as a run's own was read, since a few rows say too little of what a column is."""

from dataclasses import replace
from typing import Any

from hcbm.sources.tables.cells import fold
from hcbm.sources.tables.options import Options, Trained
from hcbm.sources.tables.table import Table


def as_trained(table: Table, trained: Trained) -> Table:
    """The table, with options that take the run's concepts and task. The user's own come first."""
    options, schema, used = table.options, trained.schema, Options.of(_usable(table, trained))
    columns = {fold(column): column for column in table.columns}
    for column in table.named("ignore"):
        del columns[fold(column)]
    kinds: dict[str, Any] = {}
    for attribute in schema.attributes:
        if (name := columns.get(fold(attribute.name))) is None:
            continue
        if attribute.kind == "ordinal" and attribute.levels:
            kinds[name] = attribute.levels
        elif attribute.levels:
            kinds[name] = "multiple" if attribute.kind == "multiple" else "categorical"
        elif attribute.kind != "binary" and len(table.present(name)) <= 2:
            kinds[name] = attribute.kind  # or it might pass for yes and no
    names = [*schema.groups, *(concept.name for concept in schema.concepts)]
    concepts = list(dict.fromkeys(columns[fold(name)] for name in names if fold(name) in columns))
    if options.concepts is not None:
        concepts = table.named("concepts")
    options = replace(
        options,
        image=options.image or used.image,
        target=options.target or used.target,
        group=used.group if options.group is None else options.group,
        missing=used.missing if options.missing is None else options.missing,
        split=False,
        task="regression" if schema.regression else "classification",
        concepts=concepts,
        kinds={name: kinds[name] for name in concepts if name in kinds} | {**options.kinds},
    )
    return replace(table, options=options)


def _usable(table: Table, trained: Trained) -> dict[str, Any]:
    """The run's markers for a missing label, and the roles whose columns this table has too."""
    columns = set(map(fold, table.columns)) - set(map(fold, table.options.ignore))
    usable = {}
    for name, value in trained.options.items():
        named = value if isinstance(value, list) else [value]
        is_role = name in ("image", "target", "group")
        if name == "missing" or (is_role and {fold(str(each)) for each in named} <= columns):
            usable[name] = value
    return usable
