# `make docs` builds the manual into build/site. The site loads nothing from another server.
site_name: folio-rl
site_description: One readable Python file per algorithm, for world models, imitation learning and more.
site_dir: build/site
strict: true
use_directory_urls: false

theme:
  name: material
  font: false
  palette:
    primary: blue grey
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

plugins:
  - search:
      separator: '[\s\-,:;()\[\]/]+'  # so that "(GAE)" is found as GAE

hooks: [docs/site/repository.py, docs/site/flag_tables.py, docs/site/equations.py]
extra_css: [katex/katex.min.css, site/style.css]
exclude_docs: |
  site/*.py
  diagrams/*.dot
  __pycache__
not_in_nav: repository/
watch: [README.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      line_spans: L  # so that a link can lead to a line of a file
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # the same anchors as GitHub's

nav:
  - Home: index.md
  - Guide: guide.md
  - Primer: primer.md
  - Tutorials:
      - From a simulator to a policy: tutorial-simulator.md
      - From a recording to an arm: tutorial-recording.md
      - Changing a loss: tutorial-loss.md
      - A study: experiments.md
  - Model-based RL:
      - Dreamer: dreamer.md
      - DreamerV3, simplified: dreamer_v3.md
      - DreamerV3, as published: dreamer_v3_nature.md
      - PlaNet: planet.md
      - TD-MPC2: tdmpc2.md
  - Imitation learning:
      - DAgger: dagger.md
      - Convexified DAgger: ctdagger.md
      - GAIL and PPO: gail.md
      - Diffusion Policy: diffusion_policy.md
  - Off-policy and offline RL:
      - RLPD and SAC: rlpd.md
      - Recurrent SAC: sac_rnn.md
      - DIAYN: diayn.md
      - SfBC: diffusion_critic.md
      - Flow Q-learning: fql.md
  - Instruction following:
      - PVN: pvn_supervised.md
      - PVN's later phases: pvn_phases.md
  - Reference:
      - Runs: runs.md
      - Flags: flags.md
      - Your own environment: own-environment.md
      - Datasets: data.md
      - Corrections: corrections.md
      - Benchmark environments: benchmark-environments.md
      - Flocking: flocking.md
      - The drone: drone.md
      - Changelog: repository/CHANGELOG.md
  - Evidence:
      - Scoreboard: scoreboard.md
      - The papers' claims: claims.md
      - Speed: speed.md
      - Benchmarks: repository/benchmarks/README.md
