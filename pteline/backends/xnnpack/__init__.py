"""XNNPACK: any CPU, through ExecuTorch's stock TextLLMRunner."""
