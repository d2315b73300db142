# Small enough for a CPU. docs/guides/nightly.md explains the keys.
- name: rebuilt
  recipe: smollm2-135m-g32
  overrides:
    - calibration.samples=16
    - calibration.length=128
    - validate.dtypes=[fp16]
    - validate.tp=[2]
    - validate.lengths=[256]
    - validate.answer_tokens=32

- name: watched
  checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
  overrides:
    - validate.tp=[1]
    - validate.lengths=[256]
    - validate.answer_tokens=32
