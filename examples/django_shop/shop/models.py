from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=50, primary_key=True)
    stock = models.PositiveIntegerField()


class Order(models.Model):
    product = models.CharField(max_length=50)
    quantity = models.PositiveIntegerField()
    confirmed = models.BooleanField(default=False)
