"""A `Matcher` without a grammar."""


class RuleMatcher:
    """Its masks are `rule(drafts)`. `expected` lists the tokens that it was told of before the caller had them."""

    def __init__(self, rule):
        self.rule, self.expected = rule, []

    def expect(self, token_id):
        self.expected.append(token_id)

    def masks_of(self, requests):
        return [matcher.rule(drafts) for matcher, drafts in requests]
