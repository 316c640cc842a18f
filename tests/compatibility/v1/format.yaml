version: 1
template: |-
  <|im_start|>user
  {{ images | join }}{{ state if state is string else state | tojson }}
  {{ instructions }}
  {% for option in options %}
  {{ option.label }}) {{ option.key }} {{ option.description or "" }}
  {% endfor %}
  <|im_end|>
  <|im_start|>assistant
  Answer:
label_prefix: " "
temperatures: {choice: 1.2}
