"""For the reference: fences each docstring's examples, since Markdown would read their >>> as quotations."""

import re

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.M
            )
