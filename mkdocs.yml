site_name: continual-prompts
use_directory_urls: false  # so that site/index.html opens without a server

# The hooks make the README the front page, and order the navigation by its table of pages.
hooks: [docs/site/hooks.py]
exclude_docs: site/*.py*
not_in_nav: source/
watch: [README.md, continual_prompts]

validation:  # with --strict, each of these fails the build
  absolute_links: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false  # it would load from another host, and Pygments colours the code already
extra_css: [site/style.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is read, and torch is not imported
            docstring_section_style: list
            docstring_style: google
            extensions: [docs/site/examples.py]
            heading_level: 3
            line_length: 100
            members: false  # docs/reference.md lists those that are public
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
