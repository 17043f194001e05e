from django.contrib.postgres.indexes import GinIndex
from django.contrib.postgres.operations import AddIndexConcurrently, TrigramExtension
from django.db import migrations


class Migration(migrations.Migration):
    atomic = False
    dependencies = (("shop", "0002_columns"),)
    operations = (
        TrigramExtension(),
        AddIndexConcurrently("Item", GinIndex(fields=["name"], name="item_words", opclasses=["gin_trgm_ops"])),
    )
