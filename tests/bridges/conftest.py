import os

# Otherwise the A2A SDK warns, on import, of its own deprecated tracing.
os.environ["OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"] = "false"
