// Sphinx's weights for a search, changed so that a chapter's title beats a function's name.
var Scorer = {
  title: 15,
  partialTitle: 7,
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: {},
  objPrioDefault: 0,
  term: 5,
  partialTerm: 2,
};
