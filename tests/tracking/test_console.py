from lmexp.tracking import console


def test_text_stays_text(capsys):
    text = "[bold red]x[/] :smile: \x1b[2J\x07"
    console.say(text)
    console.table(text, [text], [[text]])
    console.warn(text)
    shown = "".join(capsys.readouterr())
    assert shown.count(r"[bold red]x[/] :smile: \x1b[2J\x07") == 5 and "\x1b" not in shown
