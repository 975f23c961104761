from benchmarks.page import rewrite_page

rewrite_page("benchmarks", "performance.md")
