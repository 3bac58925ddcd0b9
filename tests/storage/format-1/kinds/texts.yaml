source: texts.txt
