"""Reading the dashboard's pages and pressing their buttons, without a browser."""

from html.parser import HTMLParser

from starlette.testclient import TestClient

SECTIONS = ["/", "/jobs", "/dead", "/groups", "/limiters", "/schedules", "/workers"]
OWN = {"Origin": "http://localhost"}
SECRET = "correct-horse"


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.response, self.status = response, response.status_code
        self.elements, self.buttons, self._words = [], {}, []
        self.feed(response.text)
        self.text = " ".join(" ".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "button" and self.elements[-1][1].get("method") == "post":
            self.buttons[attributes["aria-label"]] = self.elements[-1][1]["action"]
        self.elements.append((tag, attributes))

    def handle_data(self, data):
        self._words.append(data)

    def values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]

    @property
    def next(self):
        return next((a["href"] for _, a in self.elements if a.get("rel") == "next"), None)


class Browser(TestClient):
    def __init__(self, site, **options):
        super().__init__(site, base_url="http://localhost", **options)

    def open(self, path, **query):
        return Page(self.get(path, params=query or None))

    def press(self, page, label):
        return Page(self.post(page.buttons[label], headers=OWN))
