"""report.html, as a browser would read it."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree


class Report(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text, self.charts, self.sources = set(), "", {}, []
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        found = dict(attributes)
        self.sources += [found[name] for name in ("src", "srcset", "href") if name in found]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(found["src"].partition(",")[2]))
            self.tags |= {element.tag.rpartition("}")[2] for element in svg.iter()}
            self.charts[found["id"]] = {text.strip() for text in svg.itertext()}
            assert not any("\\mathdefault" in text for text in svg.itertext()), (
                "a label shows a formula's source"
            )

    def handle_data(self, data):
        self.text += data
