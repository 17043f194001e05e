from django.contrib.postgres.functions import RandomUUID
from django.db import migrations, models
from django.db.models.functions import Now, Upper


def fill_labels(apps, _editor):
    apps.get_model("shop", "Item").objects.update(label=Upper("name"))


class Migration(migrations.Migration):
    dependencies = (("shop", "0001_item"),)
    operations = (
        migrations.AlterField("Item", "id", models.BigAutoField(primary_key=True)),
        migrations.AlterField("Item", "price", models.DecimalField(max_digits=7, decimal_places=2)),
        migrations.AddField("Item", "token", models.UUIDField(db_default=RandomUUID(), unique=True)),
        migrations.AddField("Item", "created", models.DateTimeField(db_default=Now())),
        migrations.RenameField("Item", "note", "label"),
        migrations.RunPython(fill_labels, migrations.RunPython.noop),
        migrations.AddConstraint("Item", models.CheckConstraint(condition=models.Q(price__gt=0), name="priced")),
        migrations.CreateModel(
            "Basket", [("id", models.AutoField(primary_key=True)), ("items", models.ManyToManyField("shop.Item"))]
        ),
        migrations.RenameModel("Basket", "Cart"),
    )
