from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Item",
            [
                ("id", models.AutoField(primary_key=True)),
                ("name", models.CharField(max_length=40)),
                ("price", models.CharField(max_length=10)),
                ("note", models.TextField(null=True)),
            ],
        ),
    )
