print("preparing")
with open("cache/tokens.txt", "w") as file:
    file.write("1 2 3")
