"""Whether two ways of giving some code mean the same."""

from ppo.utils.importing import PLACEHOLDER, name_of, split_name


def short_name(code: object) -> str:
    """A class has the same one whether it is given by its file, its module, itself or an object."""
    name = split_name(name_of(code))[1]
    return name.removeprefix(PLACEHOLDER).removesuffix(">").rpartition("<locals>.")[2]
