"""Raw completions, in OpenAI's form and llama.cpp's."""
