"""What a user does and sees in the table and the head of an episode."""

from playwright.sync_api import expect


def add(store, returns, **attributes):
    with store.writer() as writer:
        for value in returns:
            writer.add({"action": [0.0, 0.0]}, total_reward=value, **attributes)


def enter(page, text):
    page.fill("#where", text)
    page.press("#where", "Enter")


def sort_by(page, name, way):
    page.click(f"th button[name='{name}']")
    expect(page.locator(f"th:has(button[name='{name}'])")).to_have_attribute("aria-sort", way)


def expect_open(page, id):
    expect(page.locator(".episode:not(.beside) > header h2")).to_have_text(f"Episode {id}")


def expect_rows(page, ids):
    expect(page.locator("#rows td:first-child")).to_have_text([str(id) for id in ids])


def marks(store):
    return {
        row["id"]: row["good"] for row in store.sql("select id, good from episodes where good is not null").to_pylist()
    }


def spike(page, is_up):
    """Where on the screen the returns chart reaches highest or lowest, found from its pixels."""
    found = """(canvas, isUp) => {
        const { width, height } = canvas, { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
        const isBlue = (at) => data[4 * at + 2] - data[4 * at] > 100 && data[4 * at + 3] > 30;
        const blue = [...Array(width * height).keys()].filter(isBlue);
        const [at, box] = [blue.at(isUp ? 0 : -1), canvas.getBoundingClientRect()];
        return [box.left + (at % width), box.top + Math.floor(at / width)];
    }"""
    return page.locator("#returns canvas").evaluate(found, is_up)
