# Compares a server's prompt scores with lm-eval's own back end. It needs no download.
task: arithmetic_choices
custom_dataset: !function questions.make
test_split: test
output_type: multiple_choice
doc_to_text: "Question: What is {{question}}?\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
