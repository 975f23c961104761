from benchmarks.page import rewrite_page

rewrite_page("validation", "validation.md")
