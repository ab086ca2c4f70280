import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from playwright.sync_api import expect, sync_playwright

from overflight.core.memory import raise_gc_threshold
from overflight.core.scheme import load_scheme
from overflight.datasets.prepare import PrepareSettings, prepare_dataset
from overflight.datasets.prepared import PreparedSplit
from overflight.demo.scenes import write_bdci
from overflight.importers.formats.bdci import read_bdci
from overflight.importers.importer import ImportOptions, import_dataset
from support.stub_bundle import create_stub_bundle

raise_gc_threshold()
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples_directory():
    if not os.environ.get("OVERFLIGHT_SAMPLES"):
        pytest.skip("OVERFLIGHT_SAMPLES is not set to the directory of the real datasets")
    return Path(os.environ["OVERFLIGHT_SAMPLES"])


@pytest.fixture(scope="session")
def land_splits(tmp_path_factory):
    """The prepared splits of the generated land-cover dataset, by name."""
    directory = tmp_path_factory.mktemp("land")
    write_bdci(directory / "source")
    imported = import_dataset(read_bdci, directory / "source", directory / "data", load_scheme("bdci"), ImportOptions())
    prepare_dataset(imported.dataset, PrepareSettings(), directory / "prepared")
    return {split: PreparedSplit(directory / "prepared" / split) for split in ("train", "val", "test")}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return create_stub_bundle(tmp_path_factory.mktemp("model") / "painted")


@pytest.fixture(scope="module")
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("no Chromium on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page.set_default_navigation_timeout(120_000)  # MLflow's UI loads slowly while other tests use the cores.
        expect.set_options(timeout=60_000)
        yield page


@pytest.fixture
def offline_page(page):
    """A page in a fresh offline context. A script error, a dialog or a request to any host fails the test."""
    context = page.context.browser.new_context(offline=True)
    new_page = context.new_page()
    page_errors = []
    new_page.on("pageerror", page_errors.append)
    new_page.on("dialog", page_errors.append)
    new_page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or page_errors.append(request)
    )
    yield new_page
    context.close()
    assert page_errors == []


def pytest_collection_modifyitems(items):
    """Run the integration tests first, so that no worker starts a long file at the end."""
    items.sort(key=lambda item: item.path.parent.name != "integration")
