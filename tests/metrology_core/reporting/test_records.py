import datetime
import hashlib
import re
from pathlib import Path

import numpy as np

from metrology_core import __version__
from metrology_core.measurement.verdicts import CANNOT_TELL, FAIL
from metrology_core.reporting.html_report import Header, Section, Source
from metrology_core.reporting.records import Check, Finding, format_limits, open_record

PICTURE = np.zeros((8, 8, 3), np.uint8)


def render_record(directory, findings, sources=()):
    with open_record() as record:
        for finding in findings:
            record.add_finding(finding)
        header = Header(FAIL, "Headline", sources)
        record.write_report(directory / "r.html", "Title", header, [Section("Features")])
    return (directory / "r.html").read_text("utf-8")


def test_every_failure_precedes_the_undecided_parts_with_value_limit_and_picture(tmp_path):
    findings = [
        Finding(f"{verdict} {index}", verdict, [check], PICTURE)
        for verdict in (CANNOT_TELL, FAIL)
        for check in [Check("bore", "14.3 mm", format_limits(13.95, 14.05, "mm"), verdict)]
        for index in range(150)
    ]
    html = render_record(tmp_path, findings)
    articles = re.findall(r"<article.*?</article>", html, re.DOTALL)
    assert len(articles) == 300
    for index, article in enumerate(articles[:150]):
        for text in (f"<h3>fail {index}<", "14.3 mm", "13.95 to 14.05 mm", "data:image/jpeg"):
            assert text in article
    assert html.rindex("</article>") < html.rindex("Features")


def test_record_names_its_sources_version_and_date(tmp_path):
    (tmp_path / "plan.toml").write_bytes(b"plan")
    start_time = datetime.datetime.now().astimezone().replace(microsecond=0)
    html = render_record(tmp_path, [], [Source.from_file("Plan", tmp_path / "plan.toml")])
    for text in ("plan.toml", hashlib.sha256(b"plan").hexdigest(), f"diss-jax {__version__}"):
        assert text in html
    assert datetime.datetime.fromisoformat(re.search("Date</dt><dd>(.*?)<", html)[1]) >= start_time


def test_names_in_findings_stay_text(tmp_path):
    name = '"><script>#1'
    finding = Finding(name, FAIL, [Check(name, name, name, FAIL)], PICTURE, Path(name))
    html = render_record(tmp_path, [finding])
    assert "<script" not in html
    assert 'href="%22%3E%3Cscript%3E%231"' in html
