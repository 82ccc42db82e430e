"""Between text and tokens: prompts, chat templates, replies, tool calls and grammars."""
