def short(conversations):
    return [-len(turns[-1]["content"]) for turns in conversations]
