import numpy as np

from metrology_core.reporting.html_report import EmbeddedImage, Section, write_html_report


def test_report_escapes_all_text(tmp_path):
    text = "<script>스터드</script>"
    write_html_report(tmp_path / "p.html", text, [Section(text, text, [[text], [text]])])
    html = (tmp_path / "p.html").read_text(encoding="utf-8")
    assert "<script" not in html
    assert html.count("&lt;script&gt;스터드") == 6


def test_report_embeds_images_with_captions(tmp_path):
    image = EmbeddedImage.from_array(np.zeros((4, 4, 3), np.uint8), "A caption")
    write_html_report(tmp_path / "p.html", "Title", [Section("Heading", images=[image])])
    html = (tmp_path / "p.html").read_text(encoding="utf-8")
    assert f'<img src="{image.url}" alt="A caption">' in html
