# Zensical's settings for the manual. `manual.py` adds the navigation.
site_name: numbadcn
docs_dir: pages
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
validation:
  invalid_links: true
  invalid_link_anchors: true
markdown_extensions:
  - sane_lists
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            paths: [../..]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_named_value: false, returns_multiple_items: false}
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
