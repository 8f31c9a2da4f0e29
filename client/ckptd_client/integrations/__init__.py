"""ckptd inside training frameworks. Each framework's module imports that framework, and nothing else here does."""
