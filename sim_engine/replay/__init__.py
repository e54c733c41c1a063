"""The parts of Phase 2 behind `DataExecutor`."""
