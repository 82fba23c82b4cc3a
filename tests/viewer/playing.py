"""What the player's tests do on a page."""

from playwright.sync_api import expect

_PIXELS = """(all, [x, y]) => all.map((canvas) => [...canvas.getContext("2d").getImageData(x, y, 1, 1).data])"""


def show(page, viewer, query="", episode=0):
    page.set_viewport_size({"width": 1400, "height": 1000})
    page.goto("about:blank")
    page.goto(f"{viewer.url}/?{query}#{episode}")
    expect(page.locator(".position").first).to_contain_text("/")


def expect_step(root, step):
    expect(root.locator(".position")).to_contain_text(f"{step} / ")
    assert root.locator(".position").inner_text().startswith(f"{step} /")
    expect(root.locator("figure.stale")).to_have_count(0)


def pixels(root, x=1, y=1):
    """Each camera's red, green, blue and alpha."""
    return root.locator("canvas:has(+ figcaption)").evaluate_all(_PIXELS, [x, y])


def levels(root):
    return [pixel[0] for pixel in pixels(root)]


def plot(page, name):
    found = page.get_by_role("region", name=f"plot-{name}", exact=True)
    found.scroll_into_view_if_needed()
    return found


def expect_range(plotted, low, high):
    expect(plotted.locator(".chart")).to_have_attribute("data-high", str(high))
    expect(plotted.locator(".chart")).to_have_attribute("data-low", str(low))


def lane(page, name):
    return page.locator(f".lane[data-lane='{name}']")


def expect_titles(spans, titles):
    expect(spans).to_have_count(len(titles))
    for at, title in enumerate(titles):
        expect(spans.nth(at)).to_have_attribute("title", title)


def drag(page, target, *shares):
    """Along an element, through these shares of its width."""
    box = target.bounding_box()
    for at, share in enumerate(shares):
        page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2)
        if not at:
            page.mouse.down()
    page.mouse.up()
