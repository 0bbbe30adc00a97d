import launcher


def build():
    print("building")


launcher.once_per_machine(build, dir="cache")
launcher.once_per_machine(build, dir="cache", key="v1")
