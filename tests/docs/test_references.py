"""Checks that the docs' links, names, flags and settings agree with the source."""

import ast
import pkgutil
import re

import pytest

from diss_jax import configs as diss_configs
from metrology_core.io.workdir import flatten_mapping
from planar_jax import configs as planar_configs
from tests.docs.pages import PAGES, ROOT, read_page, read_prose

PACKAGES = ("diss_jax", "planar_jax", "metrology_core")
SOURCE = "".join(
    read_page(file)
    for directory in (*PACKAGES, "configs", "benchmarks")
    for file in (ROOT / directory).rglob("*.py")
)


def get_anchors(page):
    """Returns the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def iterate_links(page):
    """Yields the file and the anchor of each relative link in `page`."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        yield path.resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_links_and_python_names_resolve(page):
    for path, anchor in iterate_links(page):
        assert path.is_file(), path
        assert not anchor or anchor in get_anchors(path), f"{path}#{anchor}"
    for name in re.findall(rf"`((?:{'|'.join(PACKAGES)})(?:\.\w+)+)[`(]", read_prose(page)):
        assert pkgutil.resolve_name(name)
    for name in re.findall(r"`([\w/]+\.py)`", read_prose(page)):
        assert any((ROOT / directory / name).is_file() for directory in ("", *PACKAGES)), name


def test_readme_links_every_page_and_every_image_is_referenced():
    readme_targets = {path for path, _ in iterate_links("README.md")}
    assert {(ROOT / page).resolve() for page in PAGES} <= readme_targets
    all_targets = {path for page in PAGES for path, _ in iterate_links(page)}
    assert {path.resolve() for path in ROOT.glob("docs/images/*")} <= all_targets


def test_source_references_only_existing_pages():
    referenced_pages = set(re.findall(r"docs/[\w/-]+\.md", SOURCE))
    assert referenced_pages
    assert referenced_pages <= set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_documented_flags_and_statuses_occur_in_source(page):
    flags = re.findall(r"`(?:\w+ )?(--\w+)", read_prose(page))
    status_tables = re.findall(r"^\| Status \|.*?\n\n", read_prose(page), re.S | re.M)
    first_cells = re.findall(r"^\|[^|]+", "".join(status_tables), re.M)
    statuses = re.findall(r"`(\w+)`", "".join(first_cells))
    assert not [flag for flag in flags if f'"{flag}"' not in SOURCE]
    assert not [status for status in statuses if f'"{status}"' not in SOURCE]


@pytest.mark.parametrize(
    ("package", "configs"),
    [
        # For a key that both methods have, the page shows the value of the default method.
        ("diss_jax", [diss_configs.published(0.05), diss_configs.precise()]),
        ("planar_jax", [planar_configs.two_views()]),
    ],
)
def test_settings_page_matches_config_keys_and_defaults(package, configs):
    _, _, section = read_prose("docs/settings.md").partition(f"\n## {package}\n")
    section, _, _ = section.partition("\n## ")
    documented_defaults = {}
    for keys_cell, defaults_cell in re.findall(r"^\| (`[^|]+) \| ([^|]+) \|", section, re.M):
        defaults = ast.literal_eval(f"[{defaults_cell}]".replace("empty", "``").replace("`", '"'))
        documented_defaults.update(zip(re.findall(r"`(.+?)`", keys_cell), defaults, strict=True))
    expected_defaults = {}
    for config in configs:
        expected_defaults |= flatten_mapping(config.to_dict())
    assert documented_defaults == expected_defaults
