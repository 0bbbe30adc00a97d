import launcher


def build():
    print("building")


launcher.once_per_machine(build, dir="once")
launcher.once_per_machine(build, dir="once", key="v1")
