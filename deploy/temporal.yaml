# Temporal's dynamic configuration. Perdure needs none of it.

# A worker gets its session's next activity without a trip through the task queue.
system.enableActivityEagerExecution:
  - value: true
history.transferProcessorMaxPollRPS:
  - value: 1000
# It would report to an outside host.
frontend.enableServerVersionCheck:
  - value: false
