from playwright.sync_api import expect


def test_tasks_are_sorted_by_a_heading_and_lead_to_charts_and_jobs(page, jobs):
    page.goto("/tasks")
    page.get_by_role("link", name="Died").click()
    expect(page.locator("[aria-sort]")).to_have_text("Died")
    task = page.locator("tbody th a").first
    name = task.inner_text()
    task.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    page.locator(".chart .plot").first.press("ArrowLeft")
    expect(page.locator(".chart .caption")).to_contain_text(["UTC"] * 4)
    page.get_by_role("main").get_by_role("link", name="Dead").click()
    expect(page.locator("tbody").first).to_contain_text(name)
