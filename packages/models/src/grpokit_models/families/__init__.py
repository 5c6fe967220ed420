"""One file for each line of models. The registry finds every `Family`, `Wrapper` and `HeadOnly` defined here."""
