// Sphinx's search gives many pages the same score. This breaks the ties.
var Scorer = {
  score([page, title, , , score]) {
    const query = (new URLSearchParams(location.search).get("q") ?? "").trim().toLowerCase();
    if (title.toLowerCase().includes(query)) score += 10;
    if (page.startsWith("guides/") || page === "tutorial") score += 3;
    if (["changelog", "development", "explanation/benchmarks"].includes(page)) score -= 10;
    return score;
  },
  // Sphinx needs these too. They are its defaults.
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
