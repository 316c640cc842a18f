"""`--devices`: restrict the process to one GPU, or run one worker process per GPU behind a single port."""
